// The open requests, as sizes and times.

import { modelSeries, paint } from "./colours.js";
import { byId, fill, fromTemplate, setText, showList } from "./dom.js";
import { duration, number } from "./format.js";

function caption({ open, oldest }) {
  if (!open) return "None";
  return `${open > oldest.length ? `The oldest ${oldest.length} of ` : ""}${number(open)} open · sizes in tokens`;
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
      paint(row, modelSeries(status, request.model));
      fill(row, {
        model: request.model,
        id: `#${request.id}`,
        prompt: number(request.prompt_tokens),
        cached: number(request.cached_tokens),
        reply: hasBegun ? number(request.generated_tokens) : "not yet",
        firstToken: duration(request.first_token_seconds),
        age: duration(request.age_seconds),
      });
    },
  );
}
