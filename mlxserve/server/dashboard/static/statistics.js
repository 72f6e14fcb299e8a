// Sums and quantiles.

export const sum = (items, key) => items.reduce((total, item) => total + item[key], 0);

/** By nearest rank. Undefined for no values. */
export const quantile = (values, share) =>
  values.toSorted((a, b) => a - b)[Math.ceil(share * values.length) - 1];
