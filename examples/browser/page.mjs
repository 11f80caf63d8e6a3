import { load } from "./vad/vad.mjs";
import { plot } from "./plot.mjs";
import { CHUNK, CHUNK_SECONDS, SAMPLE_RATE, levelOf, segmentsOf } from "./speech.mjs";

const LIVE_SECONDS = 10;
const element = (id) => document.getElementById(id);
let stopListening = null;

function show(points, seconds, status) {
  const segments = segmentsOf(points);
  plot(element("plot"), points, segments, seconds);
  const item = ([start, end]) => {
    const textContent = `speech from ${start.toFixed(2)} s to ${end.toFixed(2)} s`;
    return Object.assign(document.createElement("li"), { textContent });
  };
  element("segments").replaceChildren(...segments.map(item));
  element("status").textContent = status;
}

// `file` is a File or a Response. The browser decodes it, and resamples it to the context's rate.
async function analyse(file) {
  await stopListening?.();
  const sound = await new OfflineAudioContext(1, 1, SAMPLE_RATE).decodeAudioData(await file.arrayBuffer());
  const samples = new Float32Array(Math.ceil(sound.length / CHUNK) * CHUNK);
  for (let channel = 0; channel < sound.numberOfChannels; channel++) {
    sound.getChannelData(channel).forEach((x, n) => (samples[n] += x / sound.numberOfChannels));
  }

  const model = await load();
  const points = [];
  const began = performance.now();
  for (let start = 0; start < samples.length; start += CHUNK) {
    const chunk = samples.subarray(start, start + CHUNK);
    points.push({ level: levelOf(chunk), probability: model.forward(chunk)[0] });
  }
  const took = `${sound.duration.toFixed(1)} s of sound took ${(performance.now() - began).toFixed(0)} ms.`;
  show(points, points.length * CHUNK_SECONDS, took);
}

async function listen() {
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  const audio = new AudioContext({ sampleRate: SAMPLE_RATE });
  await audio.audioWorklet.addModule("listener.mjs");
  const wasm = await (await fetch("vad/vad.wasm")).arrayBuffer();
  const mono = { channelCount: 1, channelCountMode: "explicit" };
  const listener = new AudioWorkletNode(audio, "listener", { ...mono, processorOptions: { wasm } });
  audio.createMediaStreamSource(stream).connect(listener).connect(audio.destination);

  let points = [];
  listener.port.onmessage = ({ data }) => {
    points = [...points, data].slice(-LIVE_SECONDS / CHUNK_SECONDS);
    show(points, LIVE_SECONDS, `Listening. These are the last ${LIVE_SECONDS} seconds.`);
  };
  element("microphone").textContent = "Stop listening";
  stopListening = () => {
    stopListening = listener.port.onmessage = null;
    element("microphone").textContent = "Use the microphone";
    element("status").textContent = "Stopped.";
    stream.getTracks().forEach((track) => track.stop());
    return audio.close();
  };
}

const reporting = (action) => () =>
  action().catch((error) => (element("status").textContent = `That did not work: ${error.message}`));

element("sample").onclick = reporting(async () => analyse(await fetch("speech.wav")));
element("file").onchange = reporting(() => analyse(element("file").files[0]));
element("microphone").onclick = reporting(() => stopListening?.() ?? listen());
