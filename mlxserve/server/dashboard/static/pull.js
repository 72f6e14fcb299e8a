// The form that downloads a model into the library.

import { explain } from "./api.js";
import { byId, setText } from "./dom.js";
import { size } from "./format.js";
import { pullSteps } from "./stream.js";

const [input, button, bar, progress, outcome] = ["name", "button", "bar", "progress", "outcome"].map((part) =>
  byId(`pull-${part}`),
);
/** Aborts the download that is under way, if one is. */
let pulling = null;

function setPulling(controller) {
  pulling = controller;
  setText(button, pulling ? "Stop" : "Download");
  setText(progress, "");
  input.readOnly = Boolean(pulling);
  bar.hidden = !pulling;
}

function showStep({ status, completed = 0, total }) {
  // A bar without a value shows a stage of unknown length.
  if (total) bar.value = completed / total;
  else bar.removeAttribute("value");
  setText(progress, total ? `${status} · ${size(completed)} of ${size(total)}` : status);
}

function tell(text, tone) {
  setText(outcome, text);
  outcome.dataset.tone = tone;
}

async function pull(name) {
  setPulling(new AbortController());
  tell("", "plain");
  showStep({ status: "starting" });
  try {
    for await (const step of pullSteps(name, pulling.signal)) showStep(step);
    input.value = "";
    tell(`Downloaded ${name}.`, "plain");
  } catch (error) {
    if (pulling.signal.aborted) tell(`Stopped the download of ${name}.`, "plain");
    else tell(explain(error), "bad");
  }
  setPulling(null);
}

export function startPull(onEnd) {
  byId("pull").addEventListener("submit", (event) => {
    event.preventDefault();
    if (pulling) pulling.abort();
    else if (input.value.trim()) pull(input.value.trim()).then(onEnd);
  });
  // A second Enter would press Stop.
  input.addEventListener("keydown", (event) => {
    if (pulling && event.key === "Enter") event.preventDefault();
  });
}
