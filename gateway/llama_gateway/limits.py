"""Fixed limits, set above what real requests bring. docs/requests.md lists them."""

MIB = 1024 * 1024

BODY_BYTES = 100 * MIB  # This is the engine's own limit. It also holds after inflating.
JSON_DEPTH = 128
JSON_VALUES = 1_000_000  # This is for one document, or for one record of JSON Lines.
RECORDS = 1_000_000

MEDIA_ITEMS = 1_000  # This counts images, pages and clips in one request or record.
IMAGE_PIXELS = 8192 * 8192  # This holds a 64-megapixel photograph, or A4 at 800 dpi.

PDF_DPI = 150  # This is the default, at which small print is still legible.
PDF_DPIS = range(18, 1201)
PDF_USUAL_PIXELS = 3000 * 3000  # With no 'dpi', a larger page than A2 is scaled down to this.
PDF_PIXELS = 6000 * 6000  # This holds A4 at 600 dpi.
PDF_PROMPT_PAGES = 100  # The engine holds all the pictures of one prompt in memory at once.
PDF_SECONDS = 20  # This is for one page.
PDF_MEMORY = 768 * MIB  # This is the address space of one reading process.
PDF_READERS = 2

FETCH_BYTES = 32 * MIB
FETCH_SECONDS = 20
FETCH_REDIRECTS = 5
