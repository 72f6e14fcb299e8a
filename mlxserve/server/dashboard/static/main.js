// Connects the poller to the panels.

import { showBudget } from "./budget.js";
import { offerModels, startChat } from "./chat.js";
import { byId, setText } from "./dom.js";
import { showHealth, showOutage, showState } from "./health.js";
import { showModels } from "./models.js";
import { Poller } from "./poller.js";
import { Rates } from "./rates.js";
import { showClients, showRequests } from "./requests.js";
import { showTiles } from "./tiles.js";
import { askForKey, onKey, showPanels } from "./unlock.js";

const UNAUTHORIZED = 401;

const rates = new Rates();
const poller = new Poller(showStatus, showError);
let isPaused = false;

function showStatus(status) {
  const byModel = rates.note(status);
  showHealth(status);
  showBudget(status);
  showTiles(status, byModel);
  showModels(status, byModel);
  showClients(status);
  showRequests(status);
  offerModels(status.models);
  showPanels(true);
}

function showError(error) {
  if (error.status !== UNAUTHORIZED) return showOutage(error);
  poller.stop();
  showState("Locked", "warn");
  askForKey();
}

function togglePause() {
  isPaused = !isPaused;
  setText(byId("pause"), isPaused ? "Resume" : "Pause");
  if (!isPaused) return poller.start();
  poller.stop();
  showState("Paused", "plain");
}

byId("pause").addEventListener("click", togglePause);
onKey(() => poller.start());
startChat();
poller.start();
