// The memory budget: a bar, and a row for each process that shares it.

import { modelSeries, paint } from "./colours.js";
import { byId, fill, fromTemplate, setText, showList } from "./dom.js";
import { percent, size } from "./format.js";

function describe(entry, status) {
  const isOurs = entry.server_pid === status.pid;
  const owner = entry.is_engine ? "another server’s model" : "another server";
  const notes = [!isOurs && owner, `pid ${entry.pid}`, entry.suspended && "suspended"];
  const ownSeries = entry.is_engine ? modelSeries(entry.name) : "server";
  return {
    ...entry,
    name: isOurs && !entry.is_engine ? "This server" : entry.name,
    detail: notes.filter(Boolean).join(" · "),
    series: isOurs ? ownSeries : "other",
    group: isOurs ? 0 : entry.server_pid,
  };
}

function showBar(processes, scaleBytes) {
  const segments = processes.flatMap(({ name, series, fixed_bytes, pool_bytes }) => [
    { series, bytes: fixed_bytes, kind: "fixed", label: name },
    { series, bytes: pool_bytes, kind: "pool", label: `${name}, KV pool` },
  ]);
  showList(
    byId("budget"),
    segments,
    () => document.createElement("div"),
    (element, segment) => {
      paint(element, segment.series);
      element.className = segment.kind;
      element.title = `${segment.label}: ${size(segment.bytes)}`;
      element.style.width = `${(100 * segment.bytes) / scaleBytes}%`;
    },
  );
}

function showRow(row, process) {
  paint(row, process.series);
  fill(row, {
    name: process.name,
    detail: process.detail,
    fixed: size(process.fixed_bytes),
    pool: process.is_engine ? size(process.pool_bytes) : "",
    total: size(process.fixed_bytes + process.pool_bytes),
  });
}

export function showBudget(status) {
  const { limit_bytes: limit, used_bytes: used, server_limit_bytes: ownLimit, entries } = status.memory;
  const processes = entries
    .map((entry) => describe(entry, status))
    .sort((a, b) => a.group - b.group || a.is_engine - b.is_engine || a.series - b.series || a.pid - b.pid);
  const rest = used > limit ? `${size(used - limit)} over` : `${size(limit - used)} free`;
  const own = ownLimit ? ` · this server may take ${size(ownLimit)}` : "";
  setText(byId("memory-used"), size(used));
  setText(
    byId("memory-limit"),
    limit ? `of ${size(limit)} · ${rest}${own}` : "used · no limit until a model loads",
  );
  byId("budget").hidden = !limit;
  byId("budget").setAttribute("aria-label", `${percent(used, limit)} of the budget is in use`);
  showBar(processes, Math.max(limit, used, 1));
  showList(byId("processes"), processes, () => fromTemplate("process-row"), showRow);
}
