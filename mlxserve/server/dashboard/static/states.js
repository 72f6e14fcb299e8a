// A model's state, in the words and tones that every panel uses.

const TONES = { ready: "good", loading: "warn", unloaded: "plain" };

/** A model that is loading counts, since it has an engine and takes memory. */
export const isLoaded = ({ state }) => state === "ready" || state === "loading";

export function stateOf({ state, problem, restarts_total }) {
  if (state === "loading" && problem && restarts_total) return "restarting";
  return state === "ready" && problem ? "unhealthy" : state;
}

export const toneOf = (model) => TONES[stateOf(model)] ?? "bad";
