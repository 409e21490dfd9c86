// From "wgtorch", the same function runs the model on the page's own thread.
import { pipeline } from "wgtorch/worker";

const [form] = document.forms;
const [input] = form.getElementsByTagName("input");
const [button] = form.getElementsByTagName("button");
const [progress] = document.getElementsByTagName("progress");
const [status] = document.getElementsByTagName("p");

function explain(error: Error) {
  status.textContent = error.message;
}

async function start() {
  const classify = await pipeline<"labels">("model/", {
    onProgress({ loaded, total }) {
      progress.value = loaded / total;
    },
  });

  async function answer() {
    const [best] = await classify(input.value);
    status.textContent = `${best.label}: ${(100 * best.score).toFixed(1)}%`;
  }

  form.onsubmit = (event) => {
    event.preventDefault();
    answer().catch(explain);
  };
  progress.hidden = true;
  button.disabled = false;
}

start().catch(explain);
