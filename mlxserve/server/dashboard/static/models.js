// Each loaded model's engine: its state and its figures.

import { modelSeries, paint } from "./colours.js";
import { byId, fill, fromTemplate, showKeyed } from "./dom.js";
import { duration, number, percent, rate, size } from "./format.js";
import { showLoadButton } from "./loading.js";
import { isLoaded, stateOf, toneOf } from "./states.js";
import { quantile } from "./statistics.js";

function detail(model) {
  if (model.state !== "ready") return "";
  const engine = `${model.runner} runner · ${model.backend}`;
  return `${engine} · ${size(model.weights_bytes)} of weights · context ${number(model.max_model_len)}`;
}

export function showModels(status, rates) {
  const loaded = status.models.filter(isLoaded);
  byId("models-empty").hidden = loaded.length > 0;
  showKeyed(
    byId("models"),
    loaded,
    ({ name }) => name,
    () => fromTemplate("model-row"),
    (row, model) => {
      const { generated } = rates[status.models.indexOf(model)];
      paint(row, modelSeries(model.name));
      row.querySelector(".badge").dataset.tone = toneOf(model);
      showLoadButton(row.querySelector("button"), model);
      fill(row, {
        name: model.name,
        state: stateOf(model),
        detail: detail(model),
        problem: model.problem ?? "",
        throughput: `${rate(generated)} tok/s`,
        firstToken: duration(quantile(model.first_token_seconds, 0.5)),
        running: number(model.running),
        waiting: number(model.waiting),
        kv: size(model.kv_used_bytes),
        hits: percent(model.cached_tokens_total, model.prompt_tokens_total),
        restarts: number(model.restarts_total),
      });
    },
  );
}
