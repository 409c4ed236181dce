// Runs the training loop, and reports on it.
import init, { Trainer } from "./tensorweld_browser.js";
import { GRID, drawCurve, drawMap } from "./plots.js";

const LAST_STEP = 1000;
// The page is drawn, and answers its user, between rounds of this many steps.
const ROUND = 10;

const $ = (id) => document.getElementById(id);
const show = (id, text) => ($(id).textContent = text);
const showError = (error) => show("error", error.message);
const nextFrame = () => new Promise(requestAnimationFrame);

// A trainer takes one call at a time, so buttons leave their work for the loop.
const clicked = new Set();
for (const id of ["restart", "mislabel"]) $(id).onclick = () => clicked.add(id);

/** The current run's `{ step, loss, milliseconds }` after each round. */
export const rounds = [];

async function trainRound(trainer) {
  const done = rounds.at(-1)?.step ?? 0;
  // The first step is a round of its own, because it also compiles shaders.
  const step = done === 0 ? 1 : done - (done % ROUND) + ROUND;
  const start = performance.now();
  const loss = await trainer.train(step - done);
  rounds.push({ step, loss, milliseconds: performance.now() - start });

  show("step", step);
  show("loss", loss.toPrecision(3));
  const milliseconds = rounds.slice(1).reduce((sum, round) => sum + round.milliseconds, 0);
  show("speed", step > 1 ? ((1000 * (step - 1)) / milliseconds).toFixed(0) : "…");
  drawCurve($("curve"), rounds, LAST_STEP);
}

async function run(trainer) {
  show("device", trainer.device() === "cpu" ? "CPU (wasm)" : "WebGPU");
  show("error", "");
  rounds.length = 0;
  const points = await trainer.points();
  const showPredictions = async () => drawMap($("map"), await trainer.predict(GRID), points);
  await showPredictions();
  while (!clicked.delete("restart")) {
    if (clicked.delete("mislabel")) await trainer.teach(0, 0, 7).catch(showError);
    if (rounds.at(-1)?.step !== LAST_STEP) {
      await trainRound(trainer);
      await showPredictions();
    }
    await nextFrame();
  }
}

async function main() {
  await init();
  for (let seed = 0; ; seed++) {
    const trainer = await Trainer.create(seed);
    await run(trainer);
    trainer.free();
  }
}

main().catch((error) => {
  showError(error);
  for (const button of document.querySelectorAll("button")) button.disabled = true;
});
