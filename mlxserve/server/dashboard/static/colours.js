// Each of this server's models has one colour in every panel.

const MODEL_COLOURS = 6;

export function modelSeries(status, name) {
  return (
    Math.max(
      status.models.findIndex((model) => model.name === name),
      0,
    ) % MODEL_COLOURS
  );
}

/** `series` is a model's number, "server" or "other". */
export function paint(element, series) {
  element.style.setProperty("--series", `var(--series-${series})`);
}
