// Changes the page in place, so that a selection and a screen reader's position survive each update.
// Strings only ever become text.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Sets the text of the descendant with each `data-field`. */
export function fill(element, fields) {
  for (const [name, text] of Object.entries(fields)) {
    setText(element.querySelector(`[data-field="${name}"]`), text);
  }
}

/** Gives `parent` one child for each item. */
export function showList(parent, items, create, show) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) parent.append(create());
  items.forEach((item, index) => show(parent.children[index], item));
}

const keys = new WeakMap();

/** Like `showList`, but a child stays with its item, so that a button never comes to mean another one. */
export function showKeyed(parent, items, keyOf, create, show) {
  const [wanted, kept] = [new Set(items.map(keyOf)), new Map()];
  for (const child of [...parent.children]) {
    if (wanted.has(keys.get(child))) kept.set(keys.get(child), child);
    else child.remove();
  }
  let next = parent.firstElementChild;
  for (const item of items) {
    const child = kept.get(keyOf(item)) ?? create(item);
    keys.set(child, keyOf(item));
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
    show(child, item);
  }
}
