// Keeps the end of the transcript in view, unless the reader has scrolled away from it.

import { byId } from "./dom.js";

// The end moves while a reply arrives, so a reader who scrolls down need only come near it.
const NEAR_END_PIXELS = 40;

const transcript = byId("transcript");
let isFollowing = true;
let lastTop = 0;

export function scrollToEnd() {
  isFollowing = true;
  transcript.scrollTop = transcript.scrollHeight;
  lastTop = transcript.scrollTop;
}

/** Any move upwards stops the following, however small, since a slow scroll moves little between two tokens. */
export function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = transcript;
  const gap = scrollHeight - scrollTop - clientHeight;
  if (gap <= 1 || (scrollTop > lastTop && gap < NEAR_END_PIXELS)) isFollowing = true;
  else if (scrollTop < lastTop) isFollowing = false;
  lastTop = scrollTop;
  change();
  if (isFollowing) scrollToEnd();
}
