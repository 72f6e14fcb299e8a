// Requests to the server, with the API key if there is one.

const KEY_ITEM = "mlxserve-api-key";
let key = storage()?.getItem(KEY_ITEM);

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Says why a request failed. The browser's own words for a lost connection help nobody. */
export const explain = (error) =>
  error instanceof ApiError ? error.message : "The connection to the server failed.";

/** A browser that blocks cookies throws at the mere mention of it. */
function storage() {
  try {
    return sessionStorage;
  } catch {
    return null;
  }
}

export const hasKey = () => Boolean(key);

export function setKey(text) {
  // A header is bytes, which `fetch` takes one to a character.
  key = String.fromCharCode(...new TextEncoder().encode(text.replace(/\p{Cc}/gu, "")));
  storage()?.setItem(KEY_ITEM, key);
}

/** Posts `body` if there is one. Paths are relative, so that a proxy may put the server under a prefix. */
export async function request(path, signal, body) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (body) headers["Content-Type"] = "application/json";
  const method = body ? "POST" : "GET";
  const response = await fetch(path, {
    method,
    headers,
    signal,
    body: JSON.stringify(body),
    cache: "no-store",
  });
  if (response.ok) return response;
  const failure = await response.json().catch(() => null);
  // Ollama's routes give the message in place of an object.
  const message = typeof failure?.error === "string" ? failure.error : failure?.error?.message;
  throw new ApiError(message ?? `The server answered with HTTP ${response.status}.`, response.status);
}
