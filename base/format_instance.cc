#include "base/format_instance.h"

QUARRY_FORMAT_INSTANCE
