export { requestDevice } from "./src/device.js";
export { openBundle } from "./src/download.js";
export { WgtorchError } from "./src/errors.js";
export { load } from "./src/load.js";
export { deleteStored, listStored } from "./src/store.js";
