"""Counts words with map and reduce, and checks the counts."""
import os
import socket
import time
from operator import add

from pyspark import SparkContext

LINE = "the ant and the hill and the queen"
LINES = 1_200_000
folder = os.getcwd()


def split_words(lines):
    yield "host " + socket.gethostname(), 1
    for line in lines:
        for word in line.lower().split():
            yield word, 1
    # Spark's Python workers are not waited for, so each has to report its own CPU time.
    with open(f"{folder}/worker-cpu.{os.getpid()}", "w") as report:
        print("cpu", time.process_time(), file=report)


with open("words.txt", "w") as text:
    text.write(f"{LINE}\n" * LINES)
spark = SparkContext(appName="word count")
spark.setLogLevel("WARN")
words = spark.textFile(f"file://{folder}/words.txt", 8).mapPartitions(split_words)
counts = dict(words.reduceByKey(add, 2).collect())
spark.stop()
assert all(counts[word] == LINES * LINE.split().count(word) for word in LINE.split()), counts
print("counted on", *sorted(key.split()[1] for key in counts if key.startswith("host ")))
