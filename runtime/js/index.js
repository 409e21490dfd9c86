export * from "./generate.js";
export * from "./pipeline.js";
export * from "./verify.js";
export * from "./wgtorch.js";
