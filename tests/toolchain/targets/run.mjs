// node run.mjs LOADER FILE INPUTS.json: prints the outputs, and the errors of some bad calls.
import { readFile } from "node:fs/promises";

const [loader, file, inputs] = process.argv.slice(2);
const model = await (await import(loader)).load({ file });
const given = JSON.parse(await readFile(inputs));
const plain = ({ data, shape }) => ({ data: Array.from(data, Number), shape });
const saved = model.saveState(), outputs = Object.values(model.run(given)).map(plain);
model.restoreState(saved.buffer);
model.restoreState(saved);
const again = Object.values(model.run(given)).map(plain);

const [first, ...others] = given;
const errors = [
  { ...first, shape: [...first.shape, 1] },
  { ...first, data: first.data.slice(1) },
  { ...first, data: Int8Array.from(first.data) },
].map((bad) => {
  try {
    model.run([bad, ...others]);
  } catch (error) {
    return error.message;
  }
});
console.log(JSON.stringify({ outputs, again, errors }));
