export { verify } from "./src/verify.js";
