// Depth estimation: a distance for each pixel.

export { OPTIONS, run } from "./tensors.js";
