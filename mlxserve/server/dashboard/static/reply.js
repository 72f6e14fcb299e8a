// One reply in the transcript, as it arrives.

import { fill, fromTemplate } from "./dom.js";
import { duration, number, rate } from "./format.js";
import { Markdown } from "./markdown.js";
import { following } from "./scrolling.js";

const FRAME_MS = 16;
// After a drawing the page rests this many times as long, so that it stays responsive under a huge block.
const REST_FACTOR = 4;

export class Reply {
  element = fromTemplate("reply");
  text = "";
  #answer = new Markdown(this.element.querySelector(".answer"));
  #reasoning = new Markdown(this.element.querySelector(".reasoning"));
  #hasReasoning = false;
  #undrawn = { answer: "", reasoning: "" };
  #timer;
  #restMs = 0;
  #askedAt = performance.now();
  #firstAt;
  #lastAt;
  #tokens;
  #finishReason;

  constructor(model) {
    fill(this.element, { model });
    this.element.setAttribute("aria-busy", "true");
  }

  get isEmpty() {
    return !this.text && !this.#hasReasoning;
  }

  read({ choices: [choice], usage }) {
    if (usage) this.#tokens = usage.completion_tokens;
    if (!choice) return;
    this.#lastAt = performance.now();
    this.#firstAt ??= this.#lastAt;
    this.#finishReason = choice.finish_reason;
    const [answer, reasoning] = [choice.delta.content ?? "", choice.delta.reasoning_content ?? ""];
    this.text += answer;
    this.#hasReasoning ||= Boolean(reasoning);
    this.#undrawn.answer += answer;
    this.#undrawn.reasoning += reasoning;
    this.#timer ??= setTimeout(() => this.#draw(), this.#restMs);
  }

  #draw() {
    clearTimeout(this.#timer);
    const [beganAt, { answer, reasoning }] = [performance.now(), this.#undrawn];
    this.#timer = undefined;
    this.#undrawn = { answer: "", reasoning: "" };
    following(() => {
      this.element.querySelector("details").hidden = !this.#hasReasoning;
      this.#reasoning.append(reasoning);
      this.#answer.append(answer);
    });
    this.#restMs = Math.max(FRAME_MS, REST_FACTOR * (performance.now() - beganAt));
  }

  /** `interruption` is for a reply that did not come to its end. Returns the line below the reply. */
  end(interruption) {
    const footer = interruption ?? this.#summary();
    this.#draw();
    following(() => {
      fill(this.element, { footer });
      this.element.removeAttribute("aria-busy");
    });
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
