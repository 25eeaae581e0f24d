-- Every script of an app starts with this. KEYS[1] is the prefix of all its keys, with their hash tag.
local app, topics, era = KEYS[1], ARGV[1], ARGV[2]
local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local WEEK = 7 * 86400 * 1000
local SKEW = 60000 -- A time that is further ahead than this came from a clock that was wrong.

local function tell(topic, message)
  call('PUBLISH', topics .. topic, cmsgpack.pack(message))
end

-- Adds to a field, and removes it at 0. Returns the sum.
local function add(key, field, change)
  local sum = call('HINCRBY', key, field, change)
  if sum == 0 then call('HDEL', key, field) end
  return sum
end

-- Whether this is the key's first use in `time`.
local function first_in(key, time)
  local left = call('PTTL', key)
  return (left < 0 or left > time) and call('SET', key, '', 'PX', time)
end

-- Brings some scores that are beyond `latest` back to it. Returns whether there were any.
local function set_back(key, latest)
  local ahead = call('ZRANGEBYSCORE', key, latest + SKEW, '+inf', 'LIMIT', 0, 200)
  for _, member in ipairs(ahead) do call('ZADD', key, latest, member) end
  return #ahead > 0
end
