// Each of this server's loaded models has one colour in every panel.

import { isLoaded } from "./states.js";

const MODEL_COLOURS = 6;

let series = new Map();

/** A model keeps its colour while it is loaded. A library has too many models for each to own one. */
export function assignColours(models) {
  const names = models.filter(isLoaded).map(({ name }) => name);
  series = new Map([...series].filter(([name]) => names.includes(name)));
  for (const name of names.filter((each) => !series.has(each))) {
    const uses = Array(MODEL_COLOURS).fill(0);
    for (const colour of series.values()) uses[colour]++;
    series.set(name, uses.indexOf(Math.min(...uses)));
  }
}

/** A model that is not loaded has the server's grey. */
export const modelSeries = (name) => series.get(name) ?? "server";

/** `series` is a model's number, "server" or "other". */
export function paint(element, series) {
  element.style.setProperty("--series", `var(--series-${series})`);
}
