-- `cache` has each cache channel's last event, and their total size under ''. `cache:expiry` orders them.
local ENTRY_OVERHEAD = 200

local function uncache(channel)
  if call('ZREM', app .. 'cache:expiry', channel) == 1 then
    add(app .. 'cache', '', 0 - call('HSTRLEN', app .. 'cache', channel) - ENTRY_OVERHEAD)
    call('HDEL', app .. 'cache', channel)
  end
end

local function cache(channel, payload, ttl, max_size)
  uncache(channel)
  call('HSET', app .. 'cache', channel, payload)
  call('ZADD', app .. 'cache:expiry', now + ttl, channel)
  add(app .. 'cache', '', #payload + ENTRY_OVERHEAD)
  for _ = 1, 1000 do
    local first = call('ZRANGE', app .. 'cache:expiry', 0, 0, 'WITHSCORES')
    if not first[1] then break end
    if tonumber(first[2]) > now and tonumber(call('HGET', app .. 'cache', '') or 0) <= max_size then break end
    uncache(first[1])
  end
  call('PEXPIRE', app .. 'cache', ttl)
  call('PEXPIRE', app .. 'cache:expiry', ttl)
end

-- The payload and when it expires, or an empty list.
local function cached(channel)
  local expires = tonumber(call('ZSCORE', app .. 'cache:expiry', channel) or 0)
  local payload = expires > now and call('HGET', app .. 'cache', channel)
  return payload and {payload, expires} or {}
end
