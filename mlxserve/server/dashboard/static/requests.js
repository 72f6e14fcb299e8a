// The open requests and each client's totals, as sizes and times.

import { modelSeries, paint } from "./colours.js";
import { byId, fill, fromTemplate, setText, showList } from "./dom.js";
import { duration, number, percent, total } from "./format.js";

export const NO_CLIENT = "-";

function caption({ open, oldest }) {
  if (!open) return "None";
  return `${open > oldest.length ? `The oldest ${oldest.length} of ` : ""}${number(open)} open · sizes in tokens`;
}

/** A request shows its prefill from the first chunk until the first token. */
function showPrefill(row, { prefilled_tokens: done, prompt_tokens: all, generated_tokens }) {
  const line = row.querySelector(".prefill");
  line.hidden = done === null || generated_tokens > 0;
  if (line.hidden) return;
  line.style.setProperty("--share", percent(done, all));
  fill(line, { prefill: `Prefill: ${number(done)} of ${number(all)}` });
}

export function showRequests(status) {
  const table = byId("requests");
  setText(byId("request-count"), caption(status.requests));
  table.hidden = !status.requests.open;
  showList(
    table.tBodies[0],
    status.requests.oldest,
    () => fromTemplate("request-row"),
    (row, request) => {
      const hasBegun = request.generated_tokens > 0;
      paint(row, modelSeries(request.model));
      showPrefill(row, request);
      fill(row, {
        model: request.model,
        id: request.client === NO_CLIENT ? `#${request.id}` : `#${request.id} · ${request.client}`,
        prompt: number(request.prompt_tokens),
        cached: number(request.cached_tokens),
        reply: hasBegun ? number(request.generated_tokens) : "not yet",
        firstToken: duration(request.first_token_seconds),
        age: duration(request.age_seconds),
      });
    },
  );
}

export function showClients({ clients }) {
  byId("clients-card").hidden = clients.every(({ name }) => name === NO_CLIENT);
  showList(
    byId("clients").tBodies[0],
    clients,
    () => fromTemplate("client-row"),
    (row, client) =>
      fill(row, {
        name: client.name === NO_CLIENT ? "No valid key" : client.name,
        open: number(client.open_requests),
        requests: total(client.requests_total),
        refusals: total(client.refusals_total),
        prompt: total(client.prompt_tokens_total),
        cached: total(client.cached_tokens_total),
        reply: total(client.generated_tokens_total),
      }),
  );
}
