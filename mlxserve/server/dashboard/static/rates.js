// Tokens a second, from the growth of the engines' counters between readings.

const WINDOW_SECONDS = 3.5;
const GAP_SECONDS = 10;

export class Rates {
  #readings = [];

  /** Returns `{generated, read}` for each model: NaN until there are two readings close enough together. */
  note(status) {
    const age = (reading) => status.uptime_seconds - reading.uptime_seconds;
    const last = this.#readings.at(-1);
    const follows = last?.pid === status.pid && age(last) > 0 && age(last) < GAP_SECONDS;
    const earlier = follows
      ? this.#readings.filter((each) => each === last || age(each) < WINDOW_SECONDS)
      : [];
    this.#readings = [...earlier, status];
    const [oldest] = this.#readings;
    // Models come and go, so a model's place in the list says nothing.
    const byName = new Map(oldest.models.map((model) => [model.name, model]));
    return status.models.map((model) => {
      const before = byName.get(model.name);
      // A new engine counts from 0. A model without one may still report its last engine's totals.
      const growth = (key) => (model.pid ? model[key] - (before?.pid === model.pid ? before[key] : 0) : 0);
      const perSecond = (key) => growth(key) / age(oldest);
      return { generated: perSecond("generated_tokens_total"), read: perSecond("prefill_tokens_total") };
    });
  }
}
