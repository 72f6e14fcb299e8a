// The latest finished requests, and where their time went.

import { modelSeries, paint } from "./colours.js";
import { byId, fill, fromTemplate, showKeyed } from "./dom.js";
import { duration, number } from "./format.js";
import { NO_CLIENT } from "./requests.js";

const FIRST_ERROR = 400;
const CLIENT_LEFT = 499;
const PHASES = ["load", "queue", "prefill", "decode"];

/** A finished request never changes, so its row is filled once. */
function createRow(request) {
  const row = fromTemplate("finished-row");
  const badge = row.querySelector(".badge");
  const endedAt = new Date(1000 * request.ended_at).toLocaleTimeString();
  const client = request.client !== NO_CLIENT && request.client;
  badge.hidden = request.status < FIRST_ERROR;
  badge.dataset.tone = request.status === CLIENT_LEFT ? "plain" : "bad";
  fill(row, {
    model: request.model,
    status: request.status === CLIENT_LEFT ? "Client left" : `HTTP ${request.status}`,
    detail: [endedAt, client, request.route].filter(Boolean).join(" · "),
    prompt: number(request.prompt_tokens),
    cached: number(request.cached_tokens),
    reply: number(request.generated_tokens),
    total: duration(request.total_seconds),
  });
  // A dash for a phase that took no time lets the others stand out.
  for (const phase of PHASES) fill(row, { [phase]: duration(request[`${phase}_seconds`] || null) });
  return row;
}

export function showFinished({ requests: { finished } }) {
  byId("finished-card").hidden = !finished.length;
  showKeyed(
    byId("finished").tBodies[0],
    finished,
    // A restarted server uses the same ids again.
    ({ id, ended_at }) => `${id} ${ended_at}`,
    createRow,
    (row, request) => paint(row, modelSeries(request.model)),
  );
}
