"""Fixed limits, set above what real requests bring. docs/requests.md lists them."""

MIB = 1024 * 1024

BODY_BYTES = 100 * MIB  # This is the engine's own limit. It also holds after inflating.
JSON_DEPTH = 128
JSON_VALUES = 1_000_000  # This is for one document, or for one record of JSON Lines.
RECORDS = 1_000_000

MEDIA_ITEMS = 1_000  # This counts images, pages and clips in one request or record.
IMAGE_PIXELS = 8192 * 8192  # This holds a 64-megapixel photograph, or A4 at 800 dpi.

FETCH_BYTES = 32 * MIB
FETCH_SECONDS = 20
FETCH_REDIRECTS = 5
