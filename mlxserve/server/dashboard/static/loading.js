// The buttons that load and unload a model.

import { explain, request } from "./api.js";
import { setText } from "./dom.js";
import { isLoaded } from "./states.js";

// A browser opens six connections to a server, and /status, the chat and a download each need one.
const MAX_PENDING = 3;

/** What has been asked for each model and is not answered yet: "load" or "unload". */
const pending = new Map();
let onChange;

const busyNote = (name) => `${name} is busy, and unloads when it is idle.`;

export function onLoadingChange(refresh) {
  onChange = refresh;
}

function showAction(button, name, action) {
  const label = { load: "Load", unload: "Unload" }[pending.get(name) ?? action];
  const text = pending.has(name) ? `${label}ing` : label;
  setText(button, text);
  button.value = action;
  button.setAttribute("aria-label", `${text} ${name}`);
  // A button that is really disabled would lose the keyboard's focus.
  button.setAttribute("aria-disabled", pending.has(name));
}

async function press(button, name) {
  if (pending.has(name)) return;
  const [action, notice] = [button.value, button.closest(".card").querySelector(".outcome")];
  const tell = (text, tone) => {
    setText(notice, text);
    notice.dataset.tone = tone;
  };
  if (pending.size >= MAX_PENDING) return tell("Wait until one of the other models is done.", "plain");
  tell("", "plain");
  pending.set(name, action);
  showAction(button, name, action);
  let next = action;
  try {
    const answer = await (await request(`models/${action}`, undefined, { model: name })).json();
    next = isLoaded(answer) ? "unload" : "load";
    if (action === "unload" && isLoaded(answer)) tell(busyNote(name), "plain");
  } catch (error) {
    tell(`${name} did not ${action}. ${explain(error)}`, "bad");
  }
  pending.delete(name);
  showAction(button, name, next);
  onChange();
}

/** Takes back the note that a model is busy, once it has unloaded. */
export function clearBusyNotes(models) {
  const outdated = models.filter((model) => !isLoaded(model)).map(({ name }) => busyNote(name));
  for (const notice of document.querySelectorAll(".outcome")) {
    if (outdated.includes(notice.textContent)) setText(notice, "");
  }
}

export function showLoadButton(button, model) {
  button.onclick = () => press(button, model.name);
  showAction(button, model.name, isLoaded(model) ? "unload" : "load");
}
