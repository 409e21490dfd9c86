// The view of CLIP and its kin: a picture, and labels of the visitor's own.

import { addField, labelsIn } from "./fields.js";
import * as looking from "./looking.js";
import { whenFree } from "./page.js";

export function open() {
  const field = addField("viewer", "candidates", "Labels, with commas between");
  field.value = "a cat, a dog, a person, a landscape";
  const view = looking.open(() => ({ labels: labelsIn(field) }));
  field.onchange = whenFree(() => view.refresh?.());
  return view;
}
