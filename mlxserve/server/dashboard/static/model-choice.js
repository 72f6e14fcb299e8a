// The choice of the model that the chat speaks to.

import { byId, setText, showKeyed } from "./dom.js";

const choice = byId("chat-model");
let offered = [];

/** Undefined if no model can chat. */
export const chosenModel = () => offered.find(({ name }) => name === choice.value);

/** Says why the chosen model takes no images, or returns "" if it does. */
export function blindness() {
  const model = chosenModel();
  if (model?.capabilities.includes("vision")) return "";
  return model ? `${model.name} cannot read images.` : "No model here can read images.";
}

/** Puts a repository's owner last, since the closed list has room only for the start of a name. */
function label(name) {
  const slash = name.lastIndexOf("/");
  return slash > 0 ? `${name.slice(slash + 1)} (${name.slice(0, slash)})` : name;
}

/** The choice stays while its model does. A loaded model is the first choice, since it answers at once. */
export function offerModels(models) {
  offered = models.filter(({ capabilities }) => capabilities.includes("completion"));
  const chosen = chosenModel() ?? offered.find(({ state }) => state === "ready") ?? offered[0];
  const names = chosen ? offered.map(({ name }) => name) : [""];
  showKeyed(
    choice,
    names,
    (name) => name,
    (name) => new Option("", name),
    (option, name) => setText(option, name ? label(name) : "No model can chat"),
  );
  choice.disabled = !chosen;
  if (chosen && choice.value !== chosen.name) choice.value = chosen.name;
}
