// Numbers as people read them. What is not known is null or NaN, and shows as a dash.

const UNKNOWN = "–";
const SIZE_UNITS = [
  ["GiB", 2 ** 30, 2],
  ["MiB", 2 ** 20, 0],
  ["KiB", 2 ** 10, 0],
];

export function number(value, digits = 0) {
  if (!Number.isFinite(value)) return UNKNOWN;
  return value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
}

/** A total that grows without end, in a few characters. */
export const total = (value) =>
  value < 10_000 ? number(value) : value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

export const rate = (value) => number(value, value > 0 && value < 10 ? 1 : 0);

export const percent = (part, whole) => (whole ? `${number((100 * part) / whole)}%` : UNKNOWN);

export function size(bytes) {
  const [unit, scale, digits] = SIZE_UNITS.find(([, scale]) => bytes >= scale) ?? ["B", 1, 0];
  return `${number(bytes / scale, digits)} ${unit}`;
}

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return UNKNOWN;
  if (seconds < 1) return `${number(seconds * 1000)} ms`;
  if (seconds < 120) return `${number(seconds, seconds < 10 ? 1 : 0)} s`;
  if (seconds < 2 * 3600) return `${number(seconds / 60)} min`;
  if (seconds < 48 * 3600) return `${number(seconds / 3600)} h`;
  return `${number(seconds / 86400)} days`;
}
