// Draws each chunk's level and probability over time, on top of the stretches of speech.
import { CHUNK_SECONDS } from "./speech.mjs";

const AXIS = 44;

export function plot(canvas, points, segments, seconds) {
  const pen = canvas.getContext("2d");
  const height = canvas.height - AXIS;
  const x = (time) => (canvas.width * time) / seconds;
  pen.reset();

  pen.fillStyle = "#fdeccb";
  for (const [start, end] of segments) pen.fillRect(x(start), 0, x(end - start), height);

  pen.fillStyle = "#a9aebb";
  points.forEach(({ level }, n) => {
    pen.fillRect(x(n * CHUNK_SECONDS), (height * (1 - level)) / 2, 0.8 * x(CHUNK_SECONDS), height * level);
  });

  Object.assign(pen, { strokeStyle: "#1f6fc4", lineWidth: 4, lineJoin: "round" });
  points.forEach(({ probability }, n) => {
    pen.lineTo(x((n + 0.5) * CHUNK_SECONDS), 8 + (height - 16) * (1 - probability));
  });
  pen.stroke();

  Object.assign(pen, { fillStyle: "#5a6274", font: "24px system-ui, sans-serif" });
  for (let time = 0; time < seconds; time += Math.ceil(seconds / 12)) {
    pen.fillRect(x(time), height, 2, 10);
    pen.fillText(`${time} s`, x(time) + 8, height + 32);
  }
}
