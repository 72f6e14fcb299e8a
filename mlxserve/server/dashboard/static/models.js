// Each model's engine: its state and its figures.

import { modelSeries, paint } from "./colours.js";
import { byId, fill, fromTemplate, showList } from "./dom.js";
import { duration, number, percent, rate, size } from "./format.js";
import { quantile } from "./statistics.js";

const TONES = { ready: "good", loading: "warn", unloaded: "plain" };

export function stateOf({ state, problem, restarts_total }) {
  if (state === "loading" && problem && restarts_total) return "restarting";
  return state === "ready" && problem ? "unhealthy" : state;
}

function detail(model) {
  if (model.state === "unloaded") return "Loads at its next request";
  if (model.state !== "ready") return "";
  const engine = `${model.runner} runner · ${model.backend}`;
  return `${engine} · ${size(model.weights_bytes)} of weights · context ${number(model.max_model_len)}`;
}

export function showModels(status, rates) {
  showList(
    byId("models"),
    status.models,
    () => fromTemplate("model-row"),
    (row, model) => {
      const state = stateOf(model);
      const { generated } = rates[status.models.indexOf(model)];
      paint(row, modelSeries(status, model.name));
      row.querySelector(".badge").dataset.tone = TONES[state] ?? "bad";
      fill(row, {
        name: model.name,
        state,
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
