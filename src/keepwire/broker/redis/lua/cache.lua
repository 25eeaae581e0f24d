-- `cache` has each cache channel's last event, and their total size under ''. `cache:expiry` orders them.
-- The last event of one name is there too, under channel .. '\n' .. name, and `cache:names:` lists a channel's.
local ENTRY_OVERHEAD = 200 -- Other releases subtract it, so it cannot change.
local NAME_OVERHEAD = 300 -- A name is held twice more.

local function uncache(channel)
  if call('ZREM', app .. 'cache:expiry', channel) == 1 then
    add(app .. 'cache', '', 0 - call('HSTRLEN', app .. 'cache', channel) - ENTRY_OVERHEAD)
    call('HDEL', app .. 'cache', channel)
    local named = string.match(channel, '^(.-)\n')
    if named then call('ZREM', app .. 'cache:names:' .. named, channel) end
  end
end

-- Returns how many events it dropped for want of room.
local function cache(channel, payload, ttl, max_size)
  uncache(channel)
  call('HSET', app .. 'cache', channel, payload)
  call('ZADD', app .. 'cache:expiry', now + ttl, channel)
  add(app .. 'cache', '', #payload + ENTRY_OVERHEAD)
  local evicted = 0
  for _ = 1, math.min(3 + #payload / ENTRY_OVERHEAD, 1000) do
    local first = call('ZRANGE', app .. 'cache:expiry', 0, 0, 'WITHSCORES')
    if not first[1] then break end
    if tonumber(first[2]) > now then
      local size = (call('HGET', app .. 'cache', '') or 0) + call('ZCARD', app .. 'cache:expiry') * NAME_OVERHEAD
      if size <= max_size then break end
      evicted = evicted + 1
    end
    uncache(first[1])
  end
  call('PEXPIRE', app .. 'cache', ttl)
  call('PEXPIRE', app .. 'cache:expiry', ttl)
  return evicted
end

local function named_field(channel, payload)
  return channel .. '\n' .. string.match(payload, '^{"event":"(.-)","channel":"')
end

local function cache_by_name(channel, payload, ttl, max_size)
  local field, names = named_field(channel, payload), app .. 'cache:names:' .. channel
  local evicted = cache(field, payload, ttl, max_size)
  if call('HEXISTS', app .. 'cache', field) == 0 then return evicted end
  call('ZADD', names, (call('ZRANGE', names, -1, -1, 'WITHSCORES')[2] or 0) + 1, field)
  call('PEXPIRE', names, ttl)
  if call('ZCARD', names) <= CACHED_NAMES then return evicted end
  uncache(call('ZPOPMIN', names)[1])
  return evicted + 1
end

-- What was cached while the clock was ahead ages from now. Returns whether there may be more.
local function set_cache_back(ttl)
  if not set_back(app .. 'cache:expiry', now + ttl) then return false end
  call('PEXPIRE', app .. 'cache', ttl)
  call('PEXPIRE', app .. 'cache:expiry', ttl)
  return true
end

-- The payload and when it expires, or an empty list.
local function cached(channel)
  local expires = tonumber(call('ZSCORE', app .. 'cache:expiry', channel) or 0)
  local payload = expires > now and call('HGET', app .. 'cache', channel)
  return payload and {payload, expires} or {}
end

-- What a joiner gets, newest first, and whether there is more than it may.
local function cached_for_joiner(channel, by_name)
  local entries, size = {}, 0
  for _, field in ipairs(by_name and call('ZREVRANGE', app .. 'cache:names:' .. channel, 0, -1) or {}) do
    local entry = cached(field)
    if entry[1] then
      size = size + #entry[1]
      if entries[1] and size > CACHED_SIZE then return {entries, 1} end
      table.insert(entries, entry)
    end
  end
  local last = not entries[1] and cached(channel) or {}
  return {last[1] and {last} or entries, 0}
end
