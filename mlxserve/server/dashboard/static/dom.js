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
