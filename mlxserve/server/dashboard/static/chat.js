// The conversation and its controls.

import { ApiError } from "./api.js";
import { byId, fill, fromTemplate, setText, showList } from "./dom.js";
import { Reply } from "./reply.js";
import { chatChunks } from "./stream.js";

const NEAR_END_PIXELS = 40;
// Safari ends a composition before the key that ends it goes down, and marks that key so.
const COMPOSING_KEY_CODE = 229;

const [transcript, input, choice] = ["transcript", "message", "chat-model"].map(byId);
let messages = [];
/** Aborts the reply that is arriving, if one is. */
let arriving = null;

/** Keeps the end in view, unless the reader has scrolled away from it. */
function following(change) {
  const wasAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < NEAR_END_PIXELS;
  change();
  if (wasAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

function setArriving(controller) {
  arriving = controller;
  setText(byId("send"), arriving ? "Stop" : "Send");
}

/** Returns what interrupted the reply, if anything did. */
async function receive(reply, asked, signal) {
  try {
    for await (const chunk of chatChunks(choice.value, asked, signal)) following(() => reply.read(chunk));
  } catch (error) {
    if (signal.aborted) return "Stopped";
    const message = error instanceof ApiError ? error.message : "The connection to the server failed.";
    following(() => setText(byId("chat-error"), message));
    return "Failed";
  }
}

async function send() {
  const content = input.value;
  if (arriving || !content.trim()) return;
  const [question, reply] = [fromTemplate("question"), new Reply(choice.value)];
  const asked = [...messages, { role: "user", content }];
  fill(question, { text: content });
  input.value = "";
  for (const id of ["chat-error", "announcement"]) setText(byId(id), "");
  transcript.append(question, reply.element);
  transcript.scrollTop = transcript.scrollHeight;

  setArriving(new AbortController());
  const interruption = await receive(reply, asked, arriving.signal);
  setArriving(null);
  if (!question.isConnected) return; // the chat was cleared meanwhile
  if (interruption && reply.isEmpty) {
    // It goes back to be edited or sent again, before whatever has been typed since.
    question.remove();
    reply.element.remove();
    input.value = input.value ? `${content}\n${input.value}` : content;
    return;
  }
  messages = [...asked, { role: "assistant", content: reply.text }];
  following(() => setText(byId("announcement"), `${reply.text}\n${reply.end(interruption)}`));
}

function clear() {
  arriving?.abort();
  messages = [];
  transcript.replaceChildren();
  for (const id of ["chat-error", "announcement"]) setText(byId(id), "");
  input.focus();
}

export function offerModels(models) {
  showList(
    choice,
    models,
    () => new Option(),
    (option, { name }) => {
      if (option.value !== name) Object.assign(option, { value: name, text: name });
    },
  );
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
}
