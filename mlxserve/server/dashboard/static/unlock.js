// The form that asks for the API key, in place of the panels.

import { hasKey, setKey } from "./api.js";
import { byId, setText } from "./dom.js";

const [form, input] = ["unlock", "key"].map(byId);

export function showPanels(areShown) {
  for (const id of ["panels", "pause", "skip"]) byId(id).hidden = !areShown;
  if (!areShown || form.hidden) return;
  form.hidden = true;
  input.value = "";
  byId("message").focus({ preventScroll: true });
}

export function askForKey() {
  showPanels(false);
  form.hidden = false;
  setText(byId("key-error"), hasKey() ? "The server refused that key." : "");
  input.focus();
  input.select();
}

export function onKey(retry) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    setText(byId("key-error"), "");
    setKey(input.value.trim());
    retry();
  });
}
