// The conversation and its controls.

import { explain } from "./api.js";
import {
  attachments,
  clearAttachments,
  imagePart,
  restoreAttachments,
  startAttachments,
} from "./attachments.js";
import { byId, fill, fromTemplate, setText } from "./dom.js";
import { blindness, chosenModel } from "./model-choice.js";
import { Reply } from "./reply.js";
import { following, scrollToEnd } from "./scrolling.js";
import { chatChunks } from "./stream.js";

// Safari ends a composition before the key that ends it goes down, and marks that key so.
const COMPOSING_KEY_CODE = 229;

const [transcript, input] = ["transcript", "message"].map(byId);
let messages = [];
/** Aborts the reply that is arriving, if one is. */
let arriving = null;

function setArriving(controller) {
  arriving = controller;
  setText(byId("send"), arriving ? "Stop" : "Send");
}

/** Returns what interrupted the reply, if anything did. */
async function receive(reply, model, asked, signal) {
  try {
    for await (const chunk of chatChunks(model, asked, signal)) reply.read(chunk);
  } catch (error) {
    if (signal.aborted) return "Stopped";
    following(() => setText(byId("chat-error"), explain(error)));
    return "Failed";
  }
}

/** Says why the chosen model cannot take the next message, or returns "" if it can. */
function obstacle(images) {
  if (!chosenModel()) return "This server has no model that can chat.";
  if (!blindness()) return "";
  if (messages.some(({ content }) => Array.isArray(content)))
    return `${blindness()} This conversation has some, so clear it or choose another model.`;
  return images.length ? `${blindness()} Remove them or choose another model.` : "";
}

function userMessage(text, images) {
  if (!images.length) return { role: "user", content: text };
  const words = text.trim() ? [{ type: "text", text }] : [];
  return { role: "user", content: [...images.map(imagePart), ...words] };
}

async function send() {
  const images = await attachments();
  const content = input.value;
  if (arriving || (!content.trim() && !images.length)) return;
  if (obstacle(images)) return setText(byId("chat-error"), obstacle(images));
  const model = chosenModel().name;
  const [question, reply] = [fromTemplate("question"), new Reply(model)];
  const asked = [...messages, userMessage(content, images)];
  fill(question, { text: content });
  question.querySelector(".thumbnails").append(...images);
  input.value = "";
  for (const id of ["chat-error", "announcement"]) setText(byId(id), "");
  transcript.append(question, reply.element);
  scrollToEnd();

  setArriving(new AbortController());
  const interruption = await receive(reply, model, asked, arriving.signal);
  setArriving(null);
  if (!question.isConnected) return; // the chat was cleared meanwhile
  if (interruption && reply.isEmpty) {
    // It goes back to be edited or sent again, before whatever has been typed since.
    question.remove();
    reply.element.remove();
    input.value = [content, input.value].filter(Boolean).join("\n");
    restoreAttachments(images);
    return;
  }
  messages = [...asked, { role: "assistant", content: reply.text }];
  setText(byId("announcement"), `${reply.text}\n${reply.end(interruption)}`);
}

function clear() {
  arriving?.abort();
  messages = [];
  transcript.replaceChildren();
  clearAttachments();
  for (const id of ["chat-error", "announcement"]) setText(byId(id), "");
  input.focus();
}

export function startChat() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    if (arriving) arriving.abort();
    else send();
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === COMPOSING_KEY_CODE)
      return;
    event.preventDefault();
    send();
  });
  byId("chat").addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) arriving?.abort();
  });
  byId("clear").addEventListener("click", clear);
  byId("chat-model").addEventListener("change", () => setText(byId("chat-error"), ""));
  startAttachments();
}
