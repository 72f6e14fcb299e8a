// Reads /status once a second, while the page is in view.

import { request } from "./api.js";

const EVERY_MS = 1000;
const TIMEOUT_MS = 5000;

export class Poller {
  #onStatus;
  #onError;
  #isWanted = false;
  #isAsking = false;
  #timer;

  constructor(onStatus, onError) {
    this.#onStatus = onStatus;
    this.#onError = onError;
    document.addEventListener("visibilitychange", () => this.#poll());
  }

  start() {
    this.#isWanted = true;
    this.#poll();
  }

  stop() {
    this.#isWanted = false;
  }

  /** Reads it now, unless the page is paused. */
  refresh() {
    this.#poll();
  }

  async #poll() {
    clearTimeout(this.#timer);
    if (!this.#isWanted || this.#isAsking || document.hidden) return;
    this.#isAsking = true;
    const show = await request("status", AbortSignal.timeout(TIMEOUT_MS))
      .then((response) => response.json())
      .then(
        (status) => () => this.#onStatus(status),
        (error) => () => this.#onError(error),
      );
    this.#isAsking = false;
    this.#timer = setTimeout(() => this.#poll(), EVERY_MS);
    if (this.#isWanted) show();
  }
}
