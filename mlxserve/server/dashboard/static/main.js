// Connects the poller to the panels.

import { showBudget } from "./budget.js";
import { startChat } from "./chat.js";
import { assignColours } from "./colours.js";
import { byId, setText } from "./dom.js";
import { showFinished } from "./finished.js";
import { showHealth, showOutage, showState } from "./health.js";
import { showLibrary, startLibrary } from "./library.js";
import { clearBusyNotes, onLoadingChange } from "./loading.js";
import { offerModels } from "./model-choice.js";
import { showModels } from "./models.js";
import { Poller } from "./poller.js";
import { startPull } from "./pull.js";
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
  assignColours(status.models);
  showHealth(status);
  showBudget(status);
  showTiles(status, byModel);
  showModels(status, byModel);
  showLibrary(status);
  clearBusyNotes(status.models);
  showClients(status);
  showRequests(status);
  showFinished(status);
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
onLoadingChange(() => poller.refresh());
startPull(() => poller.refresh());
startLibrary();
startChat();
poller.start();
