// Semantic segmentation: the scores of each class at each pixel.

export { OPTIONS, run } from "./tensors.js";
