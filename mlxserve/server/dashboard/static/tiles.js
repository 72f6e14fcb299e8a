// The four headline figures, over all models.

import { byId, fill, showList } from "./dom.js";
import { duration, number, percent, rate } from "./format.js";
import { quantile, sum } from "./statistics.js";

const BARS = 40;
let history = [];

function showChart(tile, values) {
  const chart = tile.querySelector(".chart");
  const highest = Math.max(...values, Number.MIN_VALUE);
  chart.style.setProperty("--bars", BARS);
  showList(
    chart,
    values,
    () => document.createElement("i"),
    (bar, value) => {
      bar.style.height = value ? `max(${(100 * value) / highest}%, 1px)` : 0;
    },
  );
}

function showTile(id, value, detail, series) {
  fill(byId(id), { value, detail });
  showChart(byId(id), series);
}

function showCache(models) {
  const [prompt, cached] = [sum(models, "prompt_tokens_total"), sum(models, "cached_tokens_total")];
  const disk = sum(models, "disk_hit_tokens_total");
  const memory = cached - disk;
  const tile = byId("cache");
  fill(tile, {
    value: percent(cached, prompt),
    memory: percent(memory, prompt),
    disk: percent(disk, prompt),
  });
  tile.querySelectorAll(".meter").forEach((meter, index) => {
    meter.style.setProperty("--share", percent([memory, disk][index], prompt || 1));
  });
}

export function showTiles({ models, requests }, rates) {
  const now = { generated: sum(rates, "generated"), waiting: sum(models, "waiting") };
  // Without a rate this reading follows a gap, which a chart would hide.
  history = Number.isNaN(now.generated) ? [] : [...history, now].slice(-BARS);
  const past = (key) => history.map((reading) => reading[key]);
  showTile(
    "throughput",
    rate(now.generated),
    `Prompts: ${rate(sum(rates, "read"))} tok/s`,
    past("generated"),
  );
  showTile("queue", number(now.waiting), `${number(sum(models, "running"))} running`, past("waiting"));

  const waits = requests.first_token_seconds;
  const tail = waits.length ? `${duration(quantile(waits, 0.95))} p95` : "No requests yet";
  showTile("first-token", duration(quantile(waits, 0.5)), tail, waits.slice(-BARS));
  showCache(models);
}
