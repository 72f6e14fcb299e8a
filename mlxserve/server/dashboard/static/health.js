// The state of the server as a whole: the badge, the tab's title, and the notice of an outage.

import { ApiError } from "./api.js";
import { byId, setText } from "./dom.js";
import { duration } from "./format.js";
import { stateOf } from "./states.js";

let heardAt;

export function showState(text, tone, outage = "") {
  setText(byId("health"), text);
  byId("health").dataset.tone = tone;
  setText(byId("outage"), outage);
  byId("panels").classList.toggle("stale", Boolean(outage));
  document.title = tone === "good" ? "mlxserve" : `${text} · mlxserve`;
}

export function showHealth(status) {
  heardAt = new Date();
  setText(byId("about"), `version ${status.version} · up ${duration(status.uptime_seconds)}`);
  const troubled = status.models.filter((model) => model.problem);
  if (!troubled.length) showState("Healthy", "good");
  else if (troubled.every((model) => stateOf(model) === "loading")) showState("Loading", "warn");
  else showState("Unhealthy", "bad");
}

export function showOutage(error) {
  const cause = error instanceof ApiError ? error.message : "The server does not answer.";
  const figures = heardAt ? ` The figures below are from ${heardAt.toLocaleString()}.` : "";
  showState("Unreachable", "bad", `${cause} This page keeps trying.${figures}`);
}
