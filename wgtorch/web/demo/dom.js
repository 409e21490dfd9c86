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

/** Enter sends, and Shift+Enter starts a line. @param {HTMLElement} field @param {() => void} send */
export function sendOnEnter(field, send) {
  field.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) send();
  };
}

/**
 * A double click is one press. On a button that starts and stops, a press counts only for what it
 * said when the press began.
 * @param {HTMLElement} node @param {() => unknown} press
 */
export function onToggle(node, press) {
  /** @type {string | null} */
  let said = null;
  node.onpointerdown = () => {
    said = node.textContent;
  };
  node.onclick = ({ detail: clicks }) => {
    // A key gives no clicks.
    if (!clicks || (clicks === 1 && said === node.textContent)) press();
  };
}

/** Follow a box's end as it grows, unless the visitor has scrolled away. @param {HTMLElement} box @param {() => void} change */
export function following(box, change) {
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (atEnd) box.scrollTop = box.scrollHeight;
}

/** A Save button, hidden until there is something to save. @param {HTMLElement} beside */
export function addSave(beside) {
  const node = Object.assign(element("button", {}, "Save"), { hidden: true });
  beside.after(node);
  /** @param {File} [file] */
  return (file) => {
    node.hidden = !file;
    onToggle(node, () => file && save(file, file.name));
  };
}

/** @param {Blob} file @param {string} name */
export function save(file, name) {
  const href = URL.createObjectURL(file);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
