// Every model that the server offers, in one line each.

import { byId, fill, fromTemplate, setText, showKeyed } from "./dom.js";
import { number, size } from "./format.js";
import { showLoadButton } from "./loading.js";
import { isLoaded, stateOf, toneOf } from "./states.js";
import { sum } from "./statistics.js";

const FILTER_FROM_MODELS = 8;

const filter = byId("library-filter");
let models = [];

function detail({ architecture, quantization, capabilities }) {
  const abilities = capabilities.map((each) => (each === "completion" ? "chat" : each)).join(", ");
  return [architecture, quantization, abilities].filter(Boolean).join(" · ");
}

function showRow(row, model) {
  const badge = row.querySelector(".badge");
  badge.hidden = model.state === "unloaded";
  badge.dataset.tone = toneOf(model);
  fill(row, {
    name: model.name,
    state: stateOf(model),
    detail: detail(model),
    size: model.size_bytes ? size(model.size_bytes) : "",
    // A loaded model's problem is in its tile.
    problem: isLoaded(model) ? "" : (model.problem ?? ""),
  });
  showLoadButton(row.querySelector("button"), model);
}

function showRows() {
  const words = filter.hidden ? [] : filter.value.toLowerCase().split(" ");
  const found = models.filter((model) => {
    const text = `${model.name} ${detail(model)}`.toLowerCase();
    return words.every((word) => text.includes(word));
  });
  const count = `${number(models.length)} ${models.length === 1 ? "model" : "models"}`;
  const share = found.length < models.length ? `${number(found.length)} of ` : "";
  setText(byId("library-count"), models.length ? `${share}${count} · ${size(sum(models, "size_bytes"))}` : "");
  showKeyed(byId("library"), found, ({ name }) => name, () => fromTemplate("library-row"), showRow);
}

export function showLibrary(status) {
  models = status.models;
  // Without a library, a list of loaded models would only repeat their tiles.
  byId("library-card").hidden = !status.library && models.every(isLoaded);
  byId("library-empty").hidden = models.length > 0;
  byId("pull").hidden = !status.allows_pull;
  filter.hidden = models.length < FILTER_FROM_MODELS;
  showRows();
}

export function startLibrary() {
  filter.addEventListener("input", showRows);
}
