// Counts random words and round-trips them through JSON, for the number of seconds in the first argument.

function countWords() {
  const counts = new Map();
  for (let n = 0; n < 100000; n++) {
    const word = Math.floor(Math.random() * 20000).toString(36);
    counts.set(word, (counts.get(word) ?? 0) + 1);
  }
  return JSON.parse(JSON.stringify([...counts].sort((a, b) => b[1] - a[1]))).length;
}

const end = Date.now() + 1000 * Number(process.argv[2]);
let total = 0;
while (Date.now() < end) total += countWords();
console.log(total);
