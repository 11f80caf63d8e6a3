// Runs the model on the audio thread, and posts the level and the probability of each chunk.
import { Model } from "./vad/vad.mjs";
import { CHUNK, levelOf } from "./speech.mjs";

registerProcessor("listener", class extends AudioWorkletProcessor {
  chunk = new Float32Array(CHUNK);
  result = new Float32Array(1);
  filled = 0;

  constructor({ processorOptions }) {
    super();
    this.model = new Model(processorOptions.wasm);
  }

  process([[samples = []]]) {
    for (const sample of samples) {
      this.chunk[this.filled++] = sample;
      if (this.filled < CHUNK) continue;
      this.model.forward(this.chunk, this.result);
      this.port.postMessage({ level: levelOf(this.chunk), probability: this.result[0] });
      this.filled = 0;
    }
    return true;
  }
});
