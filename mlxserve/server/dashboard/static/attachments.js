// The images that wait to be sent with the next message.

import { byId, fromTemplate, setText } from "./dom.js";
import { size } from "./format.js";
import { blindness } from "./model-choice.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// This is the server's limit for one image.
const MAX_BYTES = 32 * 2 ** 20;

const [list, picker, error] = ["attachments", "picker", "chat-error"].map(byId);
/** The data URL of each item in the list. */
const urls = new WeakMap();
let reading = Promise.resolve();

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/** A canvas needs no `data:` in the content policy, and decoding the file shows that it is an image. */
async function drawThumbnail(canvas, file) {
  const bitmap = await createImageBitmap(file);
  const { width, height } = bitmap;
  const side = Math.min(width, height);
  const middle = [(width - side) / 2, (height - side) / 2, side, side];
  const context = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
  context.drawImage(bitmap, ...middle, 0, 0, canvas.width, canvas.height);
  bitmap.close();
}

/** Returns why the file was refused, if it was. */
async function attachOne(file) {
  if (!TYPES.includes(file.type)) return `${file.name} is not a PNG, JPEG, WebP or GIF image.`;
  if (file.size > MAX_BYTES) return `${file.name} is over ${size(MAX_BYTES)}. Attach a smaller copy.`;
  const item = fromTemplate("attachment");
  const [canvas, button] = item.children;
  try {
    await drawThumbnail(canvas, file);
    urls.set(item, await dataUrl(file));
  } catch {
    return `${file.name} cannot be read as an image.`;
  }
  canvas.setAttribute("aria-label", file.name);
  button.setAttribute("aria-label", `Remove ${file.name}`);
  button.addEventListener("click", () => {
    item.remove();
    setText(error, "");
    byId("message").focus();
  });
  list.append(item);
}

function attach([...files]) {
  setText(error, blindness());
  if (blindness()) return;
  // One at a time, so that they keep their order.
  reading = reading.then(async () => {
    const refusals = [];
    for (const file of files) refusals.push(await attachOne(file));
    setText(error, refusals.filter(Boolean).join(" "));
  });
}

/** Returns the list's items, once the files that are still being read have joined them. */
export const attachments = () => reading.then(() => [...list.children]);

export const imagePart = (item) => ({ type: "image_url", image_url: { url: urls.get(item) } });

export const restoreAttachments = (items) => list.prepend(...items);

export const clearAttachments = () => list.replaceChildren();

export function startAttachments() {
  picker.accept = TYPES.join();
  picker.addEventListener("change", () => {
    attach(picker.files);
    picker.value = "";
  });
  byId("attach").addEventListener("click", () => (blindness() ? setText(error, blindness()) : picker.click()));
  byId("chat").addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // An office program puts a picture of the copied text beside the text itself.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach(files);
  });
  // The whole page takes a drop, since a near miss would open the file in place of the conversation.
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      byId("chat").classList.toggle("dropping", type === "dragover");
      if (type === "drop") attach(event.dataTransfer.files);
    });
  }
}
