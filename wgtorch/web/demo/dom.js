// Every string reaches the page as a text node: labels and names come from other people's files.

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id */
export const button = (id) => /** @type {HTMLButtonElement} */ (byId(id));

/**
 * @param {string} tag
 * @param {{className?: string, style?: Record<string, string>}} options
 * @param {...(string | Node)} children
 */
export function element(tag, { className, style = {} }, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  node.append(...children);
  return node;
}

/** Set an element's text, and hide it when there is none. @param {string} id @param {string} text */
export function say(id, text) {
  byId(id).textContent = text;
  byId(id).hidden = !text;
}

/** Three significant digits, and never an exponent. @param {number} value */
export const figure = (value) => value.toFixed(value >= 100 ? 0 : value >= 10 ? 1 : 2);

/** @param {number} bytes */
export const size = (bytes) =>
  bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${figure(bytes / 1e6)} MB`;

/** @param {string} path From this folder. */
export function fetchModule(path) {
  return import(path).catch((error) => {
    throw Object.assign(new Error(`Could not download the page's code: ${error.message}`), {
      code: "download",
    });
  });
}

/** Enter sends, and Shift+Enter starts a line. @param {HTMLElement} field @param {string} id */
export function sendOnEnter(field, id) {
  field.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (document.body.dataset.state === "ready") byId(id).click();
  };
}
