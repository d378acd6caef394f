"""Prints the events of the feed at a URL, with their times in Berlin."""

import json
import sys
from urllib.request import urlopen
from zoneinfo import ZoneInfo

from icalendar import Calendar

events = Calendar.from_ical(urlopen(sys.argv[1]).read()).events
assert not any(event.errors for event in events)
assert len({event["UID"] for event in events}) == len(events)
berlin = ZoneInfo("Europe/Berlin")
print(json.dumps([[f"{event.start.astimezone(berlin):%m-%d %H:%M}", f"{event.end:%H:%M}", event["SUMMARY"], event["STATUS"]] for event in events]))
