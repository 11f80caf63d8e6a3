// The part of web.py that runs under Node. It prints the microseconds of a call for each tool.
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

const TURNS = 25;
const { folder, calls, input, output, state, shapes, rate } = JSON.parse(process.argv[2]);
const file = (name) => new URL(`${folder}/${name}`, import.meta.url);
const zeros = (name) => new Float32Array(shapes[name].reduce((a, b) => a * b));
const frames = Array.from({ length: calls }, (_, n) => zeros(input).map((_, i) => 0.3 * Math.sin(i * i * 0.01 + n)));

const { load } = await import(file("net.mjs"));
const model = await load(readFileSync(file("net.wasm")));

ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync(file("net.onnx")));
const feeds = rate ? { [rate]: new ort.Tensor("int64", [16000n], []) } : {};
for (const name in state) feeds[name] = new ort.Tensor(zeros(name), shapes[name]);

// Each makes all the calls, and gives the first element of each first output.
const tools = [
  async () => frames.map((frame) => [model.forward(frame)].flat()[0][0]),
  async () => {
    const found = [];
    for (const frame of frames) {
      feeds[input] = new ort.Tensor(frame, shapes[input]);
      const results = await session.run(feeds);
      for (const name in state) feeds[name] = results[state[name]];
      found.push(results[output].data[0]);
    }
    return found;
  },
];

const [ours, theirs] = [await tools[0](), await tools[1]()];
if (!ours.every((x, n) => Math.abs(x - theirs[n]) < 1e-3)) throw new Error("The results differ.");

const best = [Infinity, Infinity];
for (let turn = 0; turn < TURNS; turn++) {
  for (const [number, tool] of tools.entries()) {
    const start = performance.now();
    await tool();
    best[number] = Math.min(best[number], (1000 * (performance.now() - start)) / calls);
  }
}
console.log(JSON.stringify(best));
