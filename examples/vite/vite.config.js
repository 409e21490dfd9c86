export default {
  base: "./",
  // Only "wgtorch/worker" needs these. Its worker is a module that loads code as it needs it.
  worker: { format: "es" },
  optimizeDeps: { exclude: ["wgtorch"] },
};
