// Streamed answers, as their parts: a chat completion's chunks and a download's steps.

import { ApiError, request } from "./api.js";

const DATA = "data: ";

async function* lines(response) {
  // Safari cannot iterate over a stream.
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const found = (unfinished + part.value).split("\n");
    unfinished = found.pop();
    yield* found;
  }
}

export async function* chatChunks(model, messages, signal) {
  const body = { model, messages, stream: true, stream_options: { include_usage: true } };
  for await (const line of lines(await request("v1/chat/completions", signal, body))) {
    if (!line.startsWith(DATA)) continue;
    const data = line.slice(DATA.length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ApiError(chunk.error.message);
    yield chunk;
  }
  throw new ApiError("The connection closed before the reply ended.");
}

export async function* pullSteps(model, signal) {
  for await (const line of lines(await request("api/pull", signal, { model }))) {
    if (!line.trim()) continue;
    const step = JSON.parse(line);
    if (step.error) throw new ApiError(step.error);
    if (step.status === "success") return;
    yield step;
  }
  throw new ApiError("The connection closed before the download ended.");
}
