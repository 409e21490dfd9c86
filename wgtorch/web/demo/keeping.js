// What a visitor has written outlasts a reload, and Retry after the GPU was lost. Only this tab has it.

/** @param {string} name */
const keyOf = (name) => `wgtorch ${name} ${location.pathname}`;

/** Whether there was room, and storage is allowed. @param {string} name @param {unknown} value */
export function remember(name, value) {
  try {
    sessionStorage.setItem(keyOf(name), JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** @param {string} name */
export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(keyOf(name)) ?? "");
  } catch {
    return undefined;
  }
}

/** Those of the view that is open. */
export function keepFields() {
  /** @type {NodeListOf<HTMLInputElement>} */
  const fields = document.querySelectorAll(".view:not([hidden]) :is(textarea, [type=text])");
  const kept = recall("fields") ?? {};
  for (const field of fields) field.value = kept[field.id] ?? field.value;
  addEventListener("pagehide", () => {
    remember("fields", Object.fromEntries([...fields].map(({ id, value }) => [id, value])));
  });
}
