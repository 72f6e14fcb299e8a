// One reply in the transcript, as it arrives.

import { fill, fromTemplate } from "./dom.js";
import { duration, number, rate } from "./format.js";

export class Reply {
  element = fromTemplate("reply");
  #answer = this.element.querySelector(".answer").appendChild(new Text());
  #reasoning = this.element.querySelector(".reasoning").appendChild(new Text());
  #askedAt = performance.now();
  #firstAt;
  #lastAt;
  #tokens;
  #finishReason;

  constructor(model) {
    fill(this.element, { model });
    this.element.setAttribute("aria-busy", "true");
  }

  get text() {
    return this.#answer.data;
  }

  get isEmpty() {
    return !this.#answer.length && !this.#reasoning.length;
  }

  read({ choices: [choice], usage }) {
    if (usage) this.#tokens = usage.completion_tokens;
    if (!choice) return;
    this.#lastAt = performance.now();
    this.#firstAt ??= this.#lastAt;
    this.#finishReason = choice.finish_reason;
    this.#answer.appendData(choice.delta.content ?? "");
    this.#reasoning.appendData(choice.delta.reasoning_content ?? "");
    this.element.querySelector("details").hidden = !this.#reasoning.length;
  }

  /** `interruption` is for a reply that did not come to its end. Returns the line below the reply. */
  end(interruption) {
    const footer = interruption ?? this.#summary();
    fill(this.element, { footer });
    this.element.removeAttribute("aria-busy");
    return footer;
  }

  #summary() {
    const speed = (1000 * (this.#tokens - 1)) / (this.#lastAt - this.#firstAt);
    const notes = [
      this.#finishReason === "length" && "Cut off at the length limit",
      `${number(this.#tokens)} ${this.#tokens === 1 ? "token" : "tokens"}`,
      Number.isFinite(speed) && `${rate(speed)} tok/s`,
      `first after ${duration((this.#firstAt - this.#askedAt) / 1000)}`,
    ];
    return notes.filter(Boolean).join(" · ");
  }
}
